"""Task-independent training: configs, devices, the trainer, checkpoints and run directories."""
