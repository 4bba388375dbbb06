"""`samerun verify`: whether a user's own code keeps the promise."""
