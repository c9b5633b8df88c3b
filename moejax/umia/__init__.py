"""UMIA: gates, which choose for each token and layer the experts to refine."""
