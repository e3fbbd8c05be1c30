/* A repository of the Hugging Face Hub, and the requests that carry the user's token to it. */
#pragma once

#include "source/stores/protocol.h"

/* Owns its strings, and does not change once the site is open. */
typedef struct wfs_repository {
    wfs_remote_settings settings;
    const char *type; /* "models", "datasets", "spaces" or "kernels" */
    char *id;         /* ORG/NAME */
    char *revision;
    char *name; /* the URL without its path, for messages */
    char commit[65];
    char *endpoint;
    char *token;     /* NULL if there is none */
    char *directory; /* in the Hub's own cache */
    bool is_offline;
} wfs_repository;

/* Sets all but the commit, from URL and the environment, and *BELOW to the path in it. */
int wfs_repository_init(wfs_repository *repository, const char *url, char **below,
                        wfs_error *error);
void wfs_repository_clear(wfs_repository *repository);
/* Appends ORG/NAME, after its type unless it is a model. */
void wfs_repository_add_id(const wfs_repository *repository, wfs_text *text);
/* Whether TEXT is a hash as git and the Hub write them. */
bool wfs_is_hub_hash(const char *text);

/* Performs REQUEST, with the token if its URL is the endpoint's. Fails for a status of 400 or more,
 * with what the Hub means by it. */
int wfs_repository_request(wfs_repository *repository, wfs_http_request request,
                           wfs_http_response *response, wfs_error *error);
