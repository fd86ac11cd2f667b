"""Domain adaptation methods on fixed features, as scikit-learn estimators."""
