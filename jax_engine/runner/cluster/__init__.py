"""One model over several hosts. The first schedules, and the others repeat what it does to its runner."""
