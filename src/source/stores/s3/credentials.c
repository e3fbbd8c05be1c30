#include "source/stores/s3/credentials.h"

#include <arpa/inet.h>
#include <jansson.h>
#include <string.h>

#include "base/cleanup.h"
#include "source/http/environment.h"
#include "source/http/libcurl.h"
#include "source/http/request.h"
#include "source/http/url.h"
#include "source/stores/files.h"
#include "source/stores/s3/command.h"
#include "source/stores/s3/xml.h"
#include "source/stores/secret.h"

#define ECS_AGENT "169.254.170.2"

WFS_DEFINE_AUTOPTR(json_t, json_decref)

void wfs_credentials_clear(wfs_credentials *credentials)
{
    free(credentials->key_id);
    free(credentials->secret);
    free(credentials->session_token);
    *credentials = (wfs_credentials){0};
}

const char *wfs_aws_endpoint(const wfs_profile *profile, const char *service)
{
    bool is_s3 = strcmp(service, "s3") == 0;
    if (wfs_getenv_flag("AWS_IGNORE_CONFIGURED_ENDPOINT_URLS"))
        return NULL;
    const char *url =
        wfs_getenv(is_s3 ? "AWS_ENDPOINT_URL_S3" : "AWS_ENDPOINT_URL_STS", "AWS_ENDPOINT_URL");
    if (!url)
        url = wfs_profile_get(profile, NULL, is_s3 ? "s3.endpoint_url" : "sts.endpoint_url");
    if (!url)
        url = wfs_profile_get(profile, NULL, "endpoint_url");
    return url;
}

const char *wfs_aws_domain(const char *region)
{
    return strncmp(region, "cn-", 3) == 0 ? "amazonaws.com.cn" : "amazonaws.com";
}

/* Credentials as they were found, and where. */
struct found {
    const char *origin;
    const char *key_id;
    const char *secret;
    const char *session_token;
    const char *expiration;
};

static int keep(const wfs_credentials_query *query, struct found found,
                wfs_credentials *credentials, wfs_error *error)
{
    if (!found.key_id || !found.secret)
        return wfs_fail(error, EACCES, "%s: %s gave no access key with its secret", query->name,
                        found.origin);
    WFS_TRY(wfs_read_token(found.key_id, found.origin, &credentials->key_id, error));
    WFS_TRY(wfs_read_token(found.secret, found.origin, &credentials->secret, error));
    credentials->expires = wfs_parse_timestamp(found.expiration);
    if (!found.session_token || !*found.session_token)
        return 0;
    return wfs_read_token(found.session_token, found.origin, &credentials->session_token, error);
}

static int keep_json(const wfs_credentials_query *query, const char *origin, const wfs_text *text,
                     const char *token_key, wfs_credentials *credentials, wfs_error *error)
{
    WFS_AUTOPTR(json_t) object = json_loadb(text->data, text->length, 0, NULL);
    struct found found = {.origin = origin,
                          .key_id = json_string_value(json_object_get(object, "AccessKeyId")),
                          .secret = json_string_value(json_object_get(object, "SecretAccessKey")),
                          .session_token = json_string_value(json_object_get(object, token_key)),
                          .expiration = json_string_value(json_object_get(object, "Expiration"))};
    return keep(query, found, credentials, error);
}

static int from_process(const wfs_credentials_query *query, const char *command,
                        wfs_credentials *credentials, wfs_error *error)
{
    WFS_AUTO(wfs_text) output = {0};
    WFS_TRY(wfs_run_credential_process(command, query->timeout, query->name, &output, error));
    return keep_json(query, "credential_process", &output, "SessionToken", credentials, error);
}

static int make_sts_form(const wfs_credentials_query *query, const char *token_file, wfs_text *form,
                         wfs_error *error)
{
    const char *role = wfs_profile_get(query->profile, "AWS_ROLE_ARN", "role_arn");
    const char *session =
        wfs_profile_get(query->profile, "AWS_ROLE_SESSION_NAME", "role_session_name");
    if (!role)
        return wfs_fail(error, EINVAL, "%s: a web identity needs AWS_ROLE_ARN", query->name);
    WFS_AUTOFREE char *token = NULL;
    /* The object is not what is missing. */
    if (wfs_read_token(NULL, token_file, &token, error) < 0)
        return wfs_fail(error, EACCES, "%s: cannot read the web identity's token from %s",
                        query->name, token_file);
    wfs_text_puts(form, "Action=AssumeRoleWithWebIdentity&Version=2011-06-15&RoleArn=");
    wfs_url_escape(form, role, "");
    wfs_text_puts(form, "&RoleSessionName=");
    wfs_url_escape(form, session ? session : "weightfs", "");
    wfs_text_puts(form, "&WebIdentityToken=");
    wfs_url_escape(form, token, "");
    return form->failed ? wfs_fail_memory(error) : 0;
}

static int from_web_identity(const wfs_credentials_query *query, const char *token_file,
                             wfs_credentials *credentials, wfs_error *error)
{
    WFS_AUTO(wfs_text) form = {0};
    WFS_TRY(make_sts_form(query, token_file, &form, error));
    const char *endpoint = wfs_aws_endpoint(query->profile, "sts");
    WFS_AUTOFREE char *regional =
        wfs_format("https://sts.%s.%s/", query->region, wfs_aws_domain(query->region));
    if (!regional)
        return wfs_fail_memory(error);
    wfs_http_request request = {.name = query->name,
                                .url = endpoint ? endpoint : regional,
                                .timeout = query->timeout,
                                .form = form.data,
                                .redirects = WFS_REDIRECT_NEVER,
                                .ca_bundle =
                                    wfs_profile_get(query->profile, "AWS_CA_BUNDLE", "ca_bundle")};
    WFS_AUTO(wfs_http_response) response = {0};
    WFS_TRY(wfs_http_perform(&request, &response, error));
    if (response.status != 200)
        return wfs_fail(error, EACCES, "%s: STS refuses the web identity (HTTP %ld %s)",
                        query->name, response.status, wfs_xml_error_code(&response.body).text);
    WFS_AUTOFREE char *key_id = wfs_xml_find(&response.body, "AccessKeyId");
    WFS_AUTOFREE char *secret = wfs_xml_find(&response.body, "SecretAccessKey");
    WFS_AUTOFREE char *token = wfs_xml_find(&response.body, "SessionToken");
    WFS_AUTOFREE char *expiration = wfs_xml_find(&response.body, "Expiration");
    return keep(query, (struct found){"STS", key_id, secret, token, expiration}, credentials,
                error);
}

/* Plain HTTP carries credentials only within this machine, or from the agents of ECS and EKS. */
static bool is_safe_agent(const wfs_url_origin *origin)
{
    static const char *const hosts[] = {"localhost", "[::1]", ECS_AGENT, "169.254.170.23",
                                        "[fd00:ec2::23]"};
    for (size_t i = 0; i < sizeof(hosts) / sizeof(*hosts); i++)
        if (strcasecmp(origin->host, hosts[i]) == 0)
            return true;
    uint8_t address[4];
    return origin->is_tls || (inet_pton(AF_INET, origin->host, address) == 1 && address[0] == 127);
}

static int authorize_to_agent(const wfs_http_request *request, const char *url, wfs_text *headers,
                              wfs_error *error)
{
    const char *file = wfs_getenv("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE");
    const char *value = file ? NULL : wfs_getenv("AWS_CONTAINER_AUTHORIZATION_TOKEN");
    if (!file && !value)
        return 0;
    const char *origin = file ? file : "AWS_CONTAINER_AUTHORIZATION_TOKEN";
    WFS_AUTOFREE char *token = NULL;
    if (wfs_read_token(value, origin, &token, error) < 0)
        return wfs_fail(error, EACCES, "%s: cannot read the container's token from %s",
                        request->name, origin);
    wfs_text_printf(headers, "Authorization: %s\n", token);
    return 0;
}

static int from_container(const wfs_credentials_query *query, wfs_credentials *credentials,
                          wfs_error *error)
{
    const char *relative = wfs_getenv("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI");
    WFS_AUTOFREE char *url = relative ? wfs_format("http://" ECS_AGENT "%s", relative)
                                      : strdup(wfs_getenv("AWS_CONTAINER_CREDENTIALS_FULL_URI"));
    if (!url)
        return wfs_fail_memory(error);
    WFS_TRY(wfs_curl_load(error));
    wfs_url_origin origin;
    if (!wfs_url_origin_of(url, &origin) || !is_safe_agent(&origin))
        return wfs_fail(
            error, EINVAL,
            "%s: AWS_CONTAINER_CREDENTIALS_FULL_URI must be https, or name this machine "
            "or the container's agent",
            query->name);
    wfs_http_request request = {.name = query->name,
                                .url = url,
                                .timeout = query->timeout,
                                .authorize = authorize_to_agent,
                                .redirects = WFS_REDIRECT_NEVER,
                                .avoids_proxy = !origin.is_tls};
    WFS_AUTO(wfs_http_response) response = {0};
    WFS_TRY(wfs_http_perform(&request, &response, error));
    if (response.status != 200)
        return wfs_fail(error, EACCES, "%s: the container's agent gives no credentials (HTTP %ld)",
                        query->name, response.status);
    return keep_json(query, "the container's agent", &response.body, "Token", credentials, error);
}

int wfs_credentials_find(const wfs_credentials_query *query, wfs_credentials *credentials,
                         wfs_error *error)
{
    const wfs_profile *profile = query->profile;
    struct found found = {.origin = "the environment",
                          .key_id = wfs_getenv("AWS_ACCESS_KEY_ID"),
                          .secret = wfs_getenv("AWS_SECRET_ACCESS_KEY"),
                          .session_token = wfs_getenv("AWS_SESSION_TOKEN", "AWS_SECURITY_TOKEN")};
    if (found.key_id)
        return keep(query, found, credentials, error);

    const char *token_file =
        wfs_profile_get(profile, "AWS_WEB_IDENTITY_TOKEN_FILE", "web_identity_token_file");
    if (token_file)
        return from_web_identity(query, token_file, credentials, error);

    /* Going on without these would act as somebody else than the user means. */
    if (wfs_profile_get(profile, NULL, "role_arn") ||
        wfs_profile_get(profile, NULL, "sso_session") ||
        wfs_profile_get(profile, NULL, "sso_start_url") ||
        wfs_profile_get(profile, NULL, "login_session"))
        return wfs_fail(error, ENOTSUP,
                        "%s: the profile '%s' assumes a role or signs in; use another with "
                        "`credential_process = aws configure export-credentials --profile %s`",
                        query->name, profile->name, profile->name);

    found = (struct found){.origin = "the profile",
                           .key_id = wfs_profile_get(profile, NULL, "aws_access_key_id"),
                           .secret = wfs_profile_get(profile, NULL, "aws_secret_access_key"),
                           .session_token = wfs_profile_get(profile, NULL, "aws_session_token")};
    const char *command = wfs_profile_get(profile, NULL, "credential_process");
    if (found.key_id && (profile->has_credentials_file_keys || !command))
        return keep(query, found, credentials, error);
    if (command)
        return from_process(query, command, credentials, error);

    if (wfs_getenv("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI", "AWS_CONTAINER_CREDENTIALS_FULL_URI"))
        return from_container(query, credentials, error);
    return 0;
}
