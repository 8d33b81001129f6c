"""One step of sample reweighting on a model of distilgpt2's shape, with random weights."""
