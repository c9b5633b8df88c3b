"""One model definition, in Flax NNX, for every backend and family."""
