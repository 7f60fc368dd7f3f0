"""Decoding opens only the named local file: no URL, and no file that a playlist refers to."""

import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import av
import numpy as np
import pytest
import soundfile

from speechmc.audio.read import read_audio
from speechmc.errors import AudioError

RATE = 16_000
PLAYLISTS = {
    "ffconcat": "ffconcat version 1.0\nfile {}\n",
    "m3u8": "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXT-X-MEDIA-SEQUENCE:0\n#EXTINF:1,\n{}\n#EXT-X-ENDLIST\n",
}


@pytest.fixture
def target_path(tmp_path):
    path = tmp_path / "target.mp3"  # a format that both kinds of playlist accept
    soundfile.write(path, np.full(RATE, 0.25), RATE)
    return path


@pytest.fixture
def server(target_path):
    """A loopback HTTP server with the attributes `target_url` and `requested_paths`."""

    class RecordingHandler(SimpleHTTPRequestHandler):
        def log_message(self, *arguments):
            self.server.requested_paths.append(self.path)

    with HTTPServer(("127.0.0.1", 0), partial(RecordingHandler, directory=target_path.parent)) as http_server:
        http_server.requested_paths = []
        http_server.target_url = f"http://127.0.0.1:{http_server.server_port}/{target_path.name}"
        threading.Thread(target=http_server.serve_forever, args=[0.01], daemon=True).start()
        yield http_server
        http_server.shutdown()


@pytest.mark.parametrize("playlist_format", PLAYLISTS)
def test_playlist_of_local_file_is_rejected(target_path, playlist_format):
    path = target_path.with_name(f"list.{playlist_format}")
    path.write_text(PLAYLISTS[playlist_format].format(target_path.name))
    with av.open(path) as container:  # the control: unrestricted, FFmpeg follows this playlist
        assert sum(frame.samples for frame in container.decode(audio=0)) >= RATE
    with pytest.raises(AudioError, match="not audio"):
        read_audio(path)


@pytest.mark.parametrize("playlist_format", PLAYLISTS)
def test_playlist_of_url_sends_no_request(tmp_path, server, playlist_format):
    path = tmp_path / f"list.{playlist_format}"
    path.write_text(PLAYLISTS[playlist_format].format(server.target_url))
    with pytest.raises(AudioError, match="not audio"):
        read_audio(path)
    assert server.requested_paths == []


def test_url_as_input_sends_no_request(command, server):
    status, _, errors = command("enhance", server.target_url, "-o", "out")
    assert status == 2
    assert len(errors.splitlines()) == 1
    assert server.requested_paths == []


@pytest.mark.parametrize("container", ["WAV", "FLAC"])
def test_file_name_with_protocol_prefix_is_read_literally(target_path, monkeypatch, container):
    monkeypatch.chdir(target_path.parent)
    path = Path(f"concat:{target_path.name}")
    soundfile.write(path, np.full(100, -0.5), RATE, format=container)
    assert read_audio(path).samples.tolist() == [[-0.5] * 100]
