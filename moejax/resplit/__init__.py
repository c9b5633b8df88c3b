"""RESplit: weight formats, and the rounding of weights into a base and a residual."""
