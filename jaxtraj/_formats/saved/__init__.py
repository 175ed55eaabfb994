"""What `Episodes.save` and `Writer` write as `"arrays"`."""
