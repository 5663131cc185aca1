"""WebShop without its server: the user's product files, indexed once and played in process."""
