"""`bf.load` and `bf.Model`: a trained net with its weights."""
