"""The starter's family: a band-split recurrent network that filters the mixture's spectrum."""
