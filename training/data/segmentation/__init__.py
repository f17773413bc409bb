"""Images and volumes with their masks."""
