"""The state of users' own objects: finding it, saving it, restoring it and undoing changes to it."""
