/* Messages on a Unix socket, each with at most one descriptor. Failures are negated errnos. */
#pragma once

#include <stddef.h>
#include <sys/socket.h>

/* Sends all LENGTH bytes, with FD unless that is -1. Never raises SIGPIPE. */
int wfs_packet_send(int socket, const void *bytes, size_t length, int fd);
/* Receives exactly LENGTH bytes; -EPIPE if the peer has gone, -EPROTO if a packet is longer. FD,
 * unless NULL, receives the descriptor that came with them, close-on-exec, or -1. */
int wfs_packet_receive(int socket, void *bytes, size_t length, int *fd);

/* Who made the other end; the uid is -1 if that is unknown. */
struct ucred wfs_socket_peer(int socket);
/* Makes connecting, sending and receiving fail with EAGAIN after so long. */
void wfs_socket_set_timeout(int socket, time_t seconds);
/* bind and connect for a PATH of any length. */
int wfs_socket_bind(int socket, const char *path);
int wfs_socket_connect(int socket, const char *path);
