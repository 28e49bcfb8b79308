"""What each command does once its objects have been built."""
