"""What a model is: its architecture, its layers, and how its weights reach the devices."""
