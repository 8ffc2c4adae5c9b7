"""scikit-learn estimators built on maximal correlation."""
