"""Resident copies that processes share: attached as stored, or published as built."""
