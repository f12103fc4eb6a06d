"""The shipped model: kernel TD whose attention heads are set in context by pretrained weights."""
