"""Where experts and their copies live, and how tokens divide among them (arXiv 2611.06057)."""
