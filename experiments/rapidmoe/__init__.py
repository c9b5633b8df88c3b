"""The experiments of RapidMoE (arXiv 2610.01265)."""
