"""The transfer study, which compares adaptation methods with a baseline and an oracle."""
