apiVersion: v2
name: moorage
description: A gateway that lets any OpenAI client talk to real coding agents, each in its own sandbox
type: application
version: 0.2.0
appVersion: 0.2.0
