"""Plans and progress, put into words."""
