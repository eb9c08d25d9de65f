"""The rules, a file each. `boosting/rule.py` says what a rule is."""
