"""Runs one block or cluster of a kernel. Each thread, which is a warpgroup, runs until it must wait for another.

Data moves as soon as a copy or a product is issued, but its event ends only when a thread has waited for it. So a
missing wait shows as a race, in whichever order the threads happen to run.
"""

import math
from collections import deque
from functools import partial
from inspect import isgenerator
from itertools import chain

import numpy as np
from jax._src import core, source_info_util
from jax._src.state import types

from tests.kernels.interpreter import twins
from tests.kernels.interpreter.arithmetic import RULES, product
from tests.kernels.interpreter.memory import Barrier, Buffer, KernelFaultError, Reference, view

_HINTS = {"async_prefetch", "griddepcontrol_launch_dependents", "griddepcontrol_wait", "set_max_registers"}
_ATOMICS = {"add": np.add, "max": np.maximum, "min": np.minimum, "or": np.bitwise_or, "and": np.bitwise_and}


def _place(equation):
    return source_info_util.summarize(equation.source_info, num_frames=2).replace("\n", " > ")


def _typed(results, equation):
    return [
        np.asarray(result).astype(var.aval.dtype, copy=False).reshape(var.aval.shape)
        for result, var in zip(results, equation.outvars, strict=True)
    ]


def _unflatten(leaves, *trees):
    """The transforms of each tree, and then the predicate if there is one."""
    leaves = iter(leaves)
    transforms = [tree.unflatten([next(leaves) for _ in range(tree.num_leaves)]) if tree else () for tree in trees]
    return *transforms, next(leaves, True)


def _allocate(aval, transforms):
    if hasattr(aval.dtype, "num_arrivals"):
        return np.array([Barrier(aval.dtype.num_arrivals) for _ in range(aval.size)]).reshape(aval.shape)
    if "Accumulator" in type(aval).__name__:
        return Buffer(np.zeros(aval.shape, aval.dtype), "accumulator")
    if any(type(transform).__name__ == "UntilingTransform" for transform in transforms):  # JAX 0.11 gives tiled shapes.
        aval = types.TransformedRef(aval.inner_aval, transforms).type
    return Buffer.empty(aval, "shared")


class Thread:
    """One warpgroup. `on_<primitive>` runs a primitive, and `enter_<primitive>` is a generator that yields to wait."""

    def __init__(self, number, count, block, axes, scopes, cluster, everyone, history):
        self.number = number
        self.block = block
        self.axes = axes
        self.history = history
        self.scopes = scopes  # what its block has allocated, scope by scope
        self.cluster = cluster  # the scopes of each block in its cluster
        self.everyone = everyone  # its block's own barrier
        # A vector clock: each thread's last tick that this one has seen
        self.clock = [int(other == number) for other in range(count)]
        self.scopes_entered = 0
        self.uncommitted = []
        self.ungrouped = []
        self.equation = None
        self.groups = {"cp.async": deque(), "TMA store": deque(), "wgmma": deque()}

    def place(self):
        return _place(self.equation)

    def evaluate(self, jaxpr, *arguments):
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], arguments, strict=True))

        def read(var):
            return np.asarray(var.val, var.aval.dtype) if isinstance(var, core.Literal) else values[var]

        for equation in jaxpr.eqns:
            name = equation.primitive.name.removesuffix("_p")
            operands = [*map(read, equation.invars)]
            self.equation = equation
            if name in RULES:
                results = RULES[name](*operands, **equation.params)
                results = _typed(results if equation.primitive.multiple_results else [results], equation)
            elif name in _HINTS:
                results = []
            elif enter := getattr(self, f"enter_{name}", None):
                results = yield from enter(*operands, **equation.params)
            else:
                results = getattr(self, f"on_{name}")(*operands, **equation.params)
            values.update(zip(equation.outvars, results or [], strict=True))
        return [*map(read, jaxpr.outvars)]

    def _call(self, jaxpr, *arguments):
        consts = map(np.asarray, getattr(jaxpr, "consts", ()))
        return self.evaluate(getattr(jaxpr, "jaxpr", jaxpr), *consts, *arguments)

    def enter_jit(self, *operands, jaxpr, **_):
        return self._call(jaxpr, *operands)

    def enter_custom_jvp_call(self, *operands, call_jaxpr, **_):
        return self._call(call_jaxpr, *operands)

    def enter_cond(self, index, *operands, branches, **_):
        return self._call(branches[int(index)], *operands)

    def enter_while(self, *operands, cond_jaxpr, cond_nconsts, body_jaxpr, body_nconsts):
        fixed = cond_nconsts + body_nconsts
        carry = operands[fixed:]
        while (yield from self._call(cond_jaxpr, *operands[:cond_nconsts], *carry))[0]:
            carry = yield from self._call(body_jaxpr, *operands[cond_nconsts:fixed], *carry)
        return carry

    def enter_scan(self, *operands, jaxpr, length, **_):
        """Mosaic takes only the scans that `fori_loop` makes, whose outputs are their carry."""
        fixed = len(operands) - len(self.equation.outvars)
        carry = operands[fixed:]
        for _ in range(length):
            carry = yield from self._call(jaxpr, *operands[:fixed], *carry)
        return carry

    def enter_mpmd_map(self, *operands, meshes, jaxprs, **_):
        """A thread's four warps, one after another."""
        for warp in range(4):
            self.axes[meshes[0].axis_name] = warp
            yield from self.evaluate(jaxprs[0], *operands)

    def enter_run_scoped(self, *operands, jaxpr, collective_axes, ref_transforms, **_):
        def allocate():
            return [*map(_allocate, (var.aval for var in jaxpr.invars), ref_transforms)]

        if not collective_axes:
            return self.evaluate(jaxpr, *operands, *allocate())
        if self.scopes_entered == len(self.scopes):
            self.scopes.append(allocate())
        self.scopes_entered += 1
        return self.evaluate(jaxpr, *operands, *self.scopes[self.scopes_entered - 1])

    def enter_run_state(self, *operands, jaxpr, **_):
        is_ref = [isinstance(var.aval, types.AbstractRef) for var in self.equation.invars]
        refs = [old if ref else Buffer(old.copy(), "accumulator") for old, ref in zip(operands, is_ref, strict=True)]
        yield from self.evaluate(jaxpr, *refs)
        self._wait("wgmma", 0)
        return [new if ref else new.values for new, ref in zip(refs, is_ref, strict=True)]

    def enter_inline_mgpu(self, *leaves, mgpu_fn, pytree_args, pytree_ref_transforms, **_):
        count = pytree_args.num_leaves
        operands = zip(leaves[:count], pytree_ref_transforms.unflatten(leaves[count:]), strict=True)
        arguments = [value if transforms is None else Reference(value, transforms) for value, transforms in operands]
        results = getattr(twins, mgpu_fn.__name__)(self, *pytree_args.unflatten(arguments))
        return (yield from results) if isgenerator(results) else _typed(results or [], self.equation)

    def on_axis_index(self, *, axis_name):
        return [np.asarray(self.axes[axis_name], np.int32)]

    def _begin(self, kind):
        """The arguments that `Buffer` takes with an access."""
        return self.history.add(kind, self.block, self.number, partial(_place, self.equation)), self.clock, self.history

    def _end(self, event):
        event.ends.append((self.number, self.clock[self.number]))
        self.uncommitted.append(event)

    def access(self, kind="access"):
        """Begins an access. It ends at once, except that a `cp.async` ends when it is waited for."""
        access = self._begin(kind)
        if kind == "cp.async":
            self.groups[kind].append([access[0]])
        else:
            self._end(access[0])
        return access

    def _wait(self, kind, left):
        while len(self.groups[kind]) > left:
            for event in self.groups[kind].popleft():
                self._end(event)

    def on_get(self, ref, *leaves, tree, **_):
        return [ref.read(tree.unflatten(leaves), *self.access())]

    on_load = on_get

    def on_swap(self, ref, values, *leaves, tree, **_):
        before = ref.write(tree.unflatten(leaves), values, *self.access())
        return [np.asarray(before)][: len(self.equation.outvars)]

    on_store = on_swap

    def on_mgpu_atomic_store(self, *leaves, args_tree, atomic_type, **_):
        ref, transforms, values = args_tree.unflatten(leaves)
        ref.write(transforms, values, *self.access("atomic"), _ATOMICS[atomic_type.value])

    def on_commit_smem(self):
        while self.uncommitted:
            self.uncommitted.pop().commits.append((self.number, self.clock[self.number]))

    def _arrive(self, barriers, transforms, *copies):
        view(barriers, transforms).item().arrive(self.clock, copies)
        self.clock[self.number] += 1

    def on_barrier_arrive(self, barriers, *leaves, transforms_treedef, **_):
        transforms, predicate = _unflatten(leaves, transforms_treedef)
        if predicate:
            self._arrive(barriers, transforms)

    def enter_barrier_wait(self, barriers, *leaves, transforms_treedef):
        barrier = view(barriers, _unflatten(leaves, transforms_treedef)[0]).item()
        phase = barrier.waits.get(self.number, 0)
        while len(barrier.phases) <= phase:
            yield lambda: len(barrier.phases) > phase
        if len(barrier.phases) > phase + 1:
            raise KernelFaultError("the barrier finished a later phase before this wait, which could then hang")
        barrier.waits[self.number] = phase + 1
        for clock, copies in barrier.phases[phase]:
            self.clock[:] = map(max, self.clock, clock)
            for copy in filter(None, copies):
                self._end(copy)

    def synchronize(self):
        """Arrives on the block's own barrier, and gives a generator that waits for its other threads."""
        self._arrive(self.everyone, ())
        return self.enter_barrier_wait(self.everyone, transforms_treedef=None)

    def on_copy_gmem_to_smem(self, source, target, *leaves, has_barrier, **trees):
        barriers, *leaves = leaves if has_barrier else (None, *leaves)
        names = ("src_transforms_treedef", "dst_transforms_treedef", "barrier_transforms_treedef")
        read, written, which, predicate = _unflatten(leaves, *map(trees.get, names))
        event = None
        if predicate:
            access = event, *_ = self._begin("TMA load" if has_barrier else "cp.async")
            target.write(written, source.read(read, *access), *access)
        if has_barrier:  # It arrives even if the predicate is false.
            self._arrive(barriers, which, event)
        else:
            self.groups["cp.async"].append([event] if predicate else [])

    def on_wait_gmem_to_smem(self, *, n):
        self._wait("cp.async", n)

    def on_arrive_after_copies(self, barriers, index):
        groups = self.groups["cp.async"]
        self._arrive(barriers, [(index,)], *chain.from_iterable(groups))
        groups.clear()

    def on_async_store_smem(self, values, target, barriers, block, *leaves, atomic, **trees):
        written, which, _ = _unflatten(leaves, trees["ref_transforms_treedef"], trees["barrier_transforms_treedef"])
        remote = dict(zip(map(id, chain(*self.scopes)), chain(*self.cluster[int(block)]), strict=True))
        access = self._begin("store to another block")
        remote[id(target)].write(written, values, *access, _ATOMICS.get(atomic))
        self._arrive(remote[id(barriers)], which, access[0])

    def on_copy_smem_to_gmem(self, source, target, *leaves, commit_group, reduction_op, **trees):
        read, written, predicate = _unflatten(leaves, trees["src_transforms_treedef"], trees["dst_transforms_treedef"])
        if predicate:
            access = self._begin("TMA store")
            target.write(written, source.read(read, *access), *access, _ATOMICS.get(reduction_op))
            self.ungrouped.append(access[0])
        if commit_group:
            self.on_commit_group()

    def on_commit_group(self):
        self.groups["TMA store"].append(self.ungrouped)
        self.ungrouped = []

    def on_wait_smem_to_gmem(self, *, n, **_):
        self._wait("TMA store", n)

    def on_wgmma_ref(self, total, left, right, *leaves, acc_transforms_tree, a_transforms_tree, b_transforms_tree):
        of_total, of_left, of_right, _ = _unflatten(leaves, acc_transforms_tree, a_transforms_tree, b_transforms_tree)
        access = self._begin("wgmma")
        dtype = total.values.dtype
        left = left.read(of_left, *access) if isinstance(left, Buffer) else left
        total.write(of_total, product(left, right.read(of_right, *access), dtype), *access, np.add)
        self.groups["wgmma"].append([access[0]])

    def on_wgmma_wait(self, *, n):
        self._wait("wgmma", n)

    def on_wgmma_accumulator_deref(self, total, *, wait_n):
        if wait_n is not None:
            self._wait("wgmma", wait_n)
        return [total.read((), *self.access())]

    def on_wgmma_accumulator_store(self, total, values):
        total.write((), values, *self.access())


def run_block(jaxpr, mesh, block, buffers, history):
    if len(mesh.cluster) > 1:
        raise NotImplementedError("the interpreter's clusters have one axis")
    size = math.prod(mesh.cluster)
    first_event = len(history.events)
    places = list(np.ndindex(size, mesh.num_threads or 1))
    cluster = {member: [] for member in range(size)}
    threads = []
    everyone = [np.array(Barrier(mesh.num_threads or 1)) for _ in range(size)]
    for number, (member, thread) in enumerate(places):
        axes = dict(zip(mesh.grid_names, block, strict=False)) | dict.fromkeys(mesh.cluster_names, member)
        axes[mesh.thread_name] = thread
        threads.append(Thread(number, len(places), block, axes, cluster[member], cluster, everyone[member], history))
    running = {thread: (thread.evaluate(jaxpr, *buffers), lambda: True) for thread in threads}
    while running:
        thread = next((thread for thread, (_, is_ready) in running.items() if is_ready()), None)
        if thread is None:
            raise KernelFaultError(f"block {block} hangs at {[thread.place() for thread in running]}")
        steps, _ = running.pop(thread)
        try:
            if is_ready := next(steps, None):
                running[thread] = steps, is_ready
        except KernelFaultError as fault:
            raise KernelFaultError(f"{fault}; in block {block}, at {thread.place()}") from None
    for event in history.events[first_event:]:
        if not event.ends:
            raise KernelFaultError(f"the block exits without waiting for {event}")
