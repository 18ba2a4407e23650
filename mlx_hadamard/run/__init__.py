"""Internal. Loading, generating, chatting and serving."""
