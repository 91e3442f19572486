"""Plans, profiles and progress, as text and as pages."""
