"""Domain adaptation methods that train a neural network, using the shared `Trainer`."""
