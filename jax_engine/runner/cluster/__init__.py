"""One model over several hosts. Host 0 schedules, and the others repeat each operation of its runner on their own."""
