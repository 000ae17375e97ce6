"""What a head does, read from its weights alone (MAPS; Elhelo and Geva)."""
