"""KServe's side: the Predictor, and one thin module for each protocol."""
