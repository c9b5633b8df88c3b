"""Reading Hugging Face checkpoints, and writing and mapping split stores."""
