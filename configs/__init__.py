"""Recipes and codebooks. This folder is installed as moejax.configs."""
