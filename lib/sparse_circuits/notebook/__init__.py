"""What notebooks need beyond the analyses: parameters, publishing, and the explorer."""
