"""What a model is made of: its config, its layers, its tensors, and what each family calls them."""
