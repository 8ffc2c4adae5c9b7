"""What users hold: saved models, galleries and estimators."""
