"""What every layer above the core needs: errors, checks, files and devices."""
