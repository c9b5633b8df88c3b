"""The experiments of vExpert (arXiv 2611.06057), and of the two papers together."""
