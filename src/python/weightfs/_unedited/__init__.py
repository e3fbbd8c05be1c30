"""`weightfsctl run --share`: a program that knows nothing of weightfs uses resident copies."""
