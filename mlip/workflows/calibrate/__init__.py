"""Give a trained model its uncertainty."""
