"""What an optimizer is, as frozen values that compare by content. Nothing here holds state."""
