"""From the names in each kind of file to raw values, and back. Whether the values fit is not decided here."""
