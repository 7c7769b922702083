"""The engine's work on the devices: it turns a `StepPlan` into a `StepResult`."""
