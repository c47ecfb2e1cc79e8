"""What any controller needs: an API client, watches, an informer cache, a work queue and leader election."""
