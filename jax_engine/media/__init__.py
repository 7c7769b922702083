"""Images: from a URL or a file to the crops that an encoder takes."""
