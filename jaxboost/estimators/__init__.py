"""scikit-learn estimators, thin over `jaxboost.fit`. This is the only package that imports scikit-learn."""
