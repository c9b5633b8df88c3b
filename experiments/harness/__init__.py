"""What all the papers' experiments share: inputs, settings, saved measurements and figures."""
