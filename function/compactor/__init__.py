"""
title: Context Compactor
description: Long chats that fit the model's window and forget nothing, with /compact, /context and /pin.
version: 0.5.0
license: MIT
required_open_webui_version: 0.12.1
"""
