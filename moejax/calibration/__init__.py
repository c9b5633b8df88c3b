"""Measuring a store on some text, and fitting gates to a budget."""
