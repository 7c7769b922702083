"""Takes a weight from its source to the devices. Loading and `update_weights` take the same trip.

A source (sources/) offers named tensors. naming.py says where each belongs in the decoder, and assembly.py makes the
canonical weights from them: one matrix for each projection, as [outputs, inputs], with no padding. placement/ then
shards those over the mesh, and each device packs its shard into the layout that its kernels want.
"""
