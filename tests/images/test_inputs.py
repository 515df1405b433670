"""Images as people send them, and as they must be refused."""

import base64
import contextlib
import gzip
import io
import struct
import subprocess
import sys
import threading
import time
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock

import pytest
from PIL import Image

from smidgen.contracts.config import ModelConfig
from smidgen.engine.images import decoding, resizing, sources, store
from smidgen.engine.images.prompts import ids_to_route_by
from smidgen.engine.router import Router, Setting
from smidgen.errors import ConfigError, InvalidRequest, Overloaded
from support.image_core import ImageCore
from support.images import photo, saved

PHOTO = photo(70, 41)
PNG = saved(PHOTO)
PLACEHOLDER = "<open><image><close>"


@pytest.fixture(scope="module")
def core(tiny):
    return ImageCore(tiny("qwen3-vl"), max_images=12, max_image_pixels=10**6)


def turned(kind, orientation):
    exif = Image.Exif()
    exif[0x112] = orientation
    return saved(PHOTO, kind, exif=exif)


def with_alpha():
    image = PHOTO.copy()
    image.putalpha(photo(70, 41, 1).convert("L"))
    return image


def png_of_zeros(side):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = struct.pack(">IIBBBBB", side, side, 1, 0, 0, 0, 0)
    pixels = zlib.compress(bytes(side * (1 + side // 8)), 1)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", pixels) + chunk(b"IEND", b"")


FILES = {
    **{f"JPEG turned by {tag}": turned("JPEG", tag) for tag in range(9)},
    "PNG turned": turned("PNG", 6),
    "WebP turned": turned("WEBP", 6),
    "CMYK": saved(PHOTO.convert("CMYK"), "JPEG"),
    "progressive grey": saved(PHOTO.convert("L"), "JPEG", progressive=True),
    "a phone's two pictures": saved(PHOTO, "MPO", save_all=True, append_images=[photo(20, 20)]),
    "PNG with alpha": saved(with_alpha()),
    "palette with a clear colour": saved(PHOTO.quantize(16), transparency=3),
    "16 bits": saved(PHOTO.convert("L").convert("I;16")),
    "WebP with alpha": saved(with_alpha(), "WEBP"),
    "animated GIF": saved(PHOTO, "GIF", save_all=True, append_images=[photo(70, 41, 1)]),
    "BMP": saved(PHOTO, "BMP"),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_gives_the_pixels_of_transformers_loader_and_processor(core, name):
    from transformers.image_utils import load_image

    loaded = load_image(base64.b64encode(FILES[name]).decode())
    [image] = core.prepared(PLACEHOLDER, [FILES[name]]).images
    _, rows, columns = core.tiny.processor(loaded)["image_grid_thw"][0]
    assert image.grid == (rows // 2, columns // 2)
    assert image.rgb == loaded.resize((4 * columns, 4 * rows), Image.Resampling.BICUBIC).tobytes()


@pytest.mark.parametrize(
    "size", [(544, 512), (521, 497), (521, 496), (544, 544), (531, 700), (896, 896), (64, 96), (2, 2)]
)
def test_resizing_in_bands_gives_pillows_own_pixels(size):
    image = photo(531, 517)
    for resample in (Image.Resampling.BILINEAR, Image.Resampling.BICUBIC):
        assert resizing.resized(image, *size, resample).tobytes() == image.resize(size, resample).tobytes()


def test_every_form_of_one_file_is_one_image(core, tmp_path):
    (tmp_path / "a.png").write_bytes(PNG)
    text = base64.b64encode(PNG).decode()
    forms = [PNG, tmp_path / "a.png", text, f"data:image/jpeg;base64,{text}", base64.encodebytes(PNG).decode()]
    forms += [base64.urlsafe_b64encode(PNG).decode().rstrip("="), f"DATA:;BASE64,{text.replace('+', '%2B')}"]
    first, *others, from_pil = core.prepared(PLACEHOLDER * 8, [*forms, PHOTO]).images
    assert all(image is first for image in others) and from_pil.rgb == first.rgb
    assert core.prepared(PLACEHOLDER, [PNG], cache_salt="another").images[0].key != first.key


def test_a_turned_photo_with_another_tag_of_the_wrong_type(core):
    tags = struct.pack(">HHIHH", 0x112, 3, 1, 6, 0) + struct.pack(">HHI4s", 0x11A, 2, 3, b"72")  # a resolution as text
    odd = saved(PHOTO, "JPEG", exif=b"Exif\0\0MM\0*\0\0\0\x08\0\x02" + tags + bytes(4))
    first, second = core.prepared(PLACEHOLDER * 2, [odd, turned("JPEG", 6)]).images
    assert (first.grid, first.rgb) == (second.grid, second.rgb)


def test_a_callers_pil_image_is_turned_and_left_as_it_was(core):
    given = Image.open(io.BytesIO(turned("JPEG", 6)))
    assert core.prepared(PLACEHOLDER, [given]).images[0].grid == (9, 5)
    assert given.size == (70, 41) and given.getexif()[0x112] == 6


@pytest.mark.parametrize(
    ("images", "cause"),
    [
        ([PNG, PNG[:200]], "image 2 of 2: it is damaged"),
        ([FILES["CMYK"][:-300]], "it is damaged: image file is truncated"),
        ([b""], "not a JPEG, PNG, WebP, GIF or BMP"),
        ([saved(PHOTO, "EPS")], "not a JPEG"),
        ([b"RIFF\0\0\0\0WAVEfmt "], "not a JPEG"),
        (["file:///photo.png"], "must begin with data:, http: or https:, not file:"),
        (["data:image/svg+xml,<svg/>"], "must have the form data:image/png;base64,DATA"),
        (["data:image/png;base64,é"], "not valid base64"),
        ([7], "must be bytes, base64"),
        ([PNG + bytes(sources.MAX_IMAGE_BYTES)], "over 16777216 bytes"),
        ([png_of_zeros(1008)], "1008 by 1008 pixels, and max_image_pixels is 1000000"),
        ([saved(Image.new("1", (70000, 1)))], "a side must have 1 to 65536"),
        ([saved(photo(603, 3))], "too thin for this model"),
        ([PNG] * 13, "13 images, and max_images is 12"),
        ([PNG] * 12, "the prompt has over 540 tokens, and max_context is 512"),
    ],
)
def test_refusals(core, images, cause):
    with pytest.raises(InvalidRequest, match=cause):
        core.prepared(PLACEHOLDER * len(images), images)


def test_a_string_is_never_a_path(core, tmp_path):
    (tmp_path / "a.png").write_bytes(PNG)
    with pytest.raises(InvalidRequest, match=r"not a JPEG|not valid base64"):
        core.prepared(PLACEHOLDER, [str(tmp_path / "a.png")])


@pytest.mark.parametrize(
    ("prompt", "settings", "cause"),
    [
        ("None", {}, "one <image> for each image, and has fewer than 1"),
        (PLACEHOLDER * 2, {}, "has more than 1"),
        (PLACEHOLDER, {"truncate_prompt_tokens": 20}, "cannot be truncated, and this one has 47 tokens"),
        (PLACEHOLDER + "a" * 470, {}, "the prompt has 517 tokens"),
    ],
)
def test_prompts_that_do_not_suit_their_images(core, prompt, settings, cause):
    with pytest.raises(InvalidRequest, match=cause):
        core.prepared(prompt, [PNG], **settings)


_OPEN_UNDER_A_CAP = """
import resource, sys
import psutil
from smidgen.engine.images import decoding
from smidgen.errors import InvalidRequest

cap = psutil.Process().memory_info().vms + 64 * 2**20
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
for path in sys.argv[1:]:
    try:
        decoding.opened(open(path, "rb").read(), 8192 * 6144)
    except InvalidRequest as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on the address space")
def test_decompression_bombs_are_refused_by_their_headers_under_a_cap_on_memory(tmp_path):
    jpeg = bytearray(saved(PHOTO, "JPEG"))
    struct.pack_into(">HH", jpeg, jpeg.index(b"\xff\xc0") + 5, 60000, 60000)
    gif = bytearray(saved(PHOTO, "GIF"))
    struct.pack_into("<HH", gif, 6, 12000, 12000)
    webp = bytearray(saved(PHOTO, "WEBP"))
    struct.pack_into("<HH", webp, 26, 16000, 16000)
    for number, data in enumerate([png_of_zeros(12000), png_of_zeros(16000), jpeg, gif, webp]):
        (tmp_path / str(number)).write_bytes(data)
    command = [sys.executable, "-c", _OPEN_UNDER_A_CAP, *tmp_path.iterdir()]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert ["max_image_pixels" in line for line in result.stdout.splitlines()] == [True] * 5, result.stdout
    assert result.stderr == ""


def test_images_are_decoded_once_and_off_the_event_loop(core):
    threads = []
    upright_rgb = decoding.upright_rgb

    def noting(image):
        threads.append(threading.current_thread())
        return upright_rgb(image)

    with mock.patch.object(decoding, "upright_rgb", noting):
        for _ in range(2):
            core.prepared(PLACEHOLDER, [saved(photo(50, 50, 7))])
    assert len(threads) == 1 and threads != [threading.current_thread()]


def test_pixels_are_bounded_and_leave_the_worker_with_their_last_request(tiny, monkeypatch):
    core = ImageCore(tiny("qwen3-vl"))
    monkeypatch.setattr(store, "_RECENT_BYTES", 0)
    monkeypatch.setattr(store, "HELD_BYTES", 10_000)
    request = core.prepared(PLACEHOLDER, [PNG])
    core.run([request, request])
    assert len(core.encoder._pixels) == 1
    with pytest.raises(Overloaded, match="images of open requests"):
        core.prepared(PLACEHOLDER, [saved(photo(70, 41, 1))])
    del request
    assert core.encoder._pixels == {}
    core.prepared(PLACEHOLDER, [saved(photo(70, 41, 1))])


def test_the_router_tells_images_of_one_size_apart(core):
    router = Router(2, prefix_cache=True)

    def route(request_id, seed):
        request = core.prepared(PLACEHOLDER + "a" * 200, [photo(70, 41, seed)])
        ids = ids_to_route_by(request.prompt_ids, core.prompts.placed(request))
        return router.route(request_id, ids, Setting("", None, None), [0, 1])

    assert [route(number, seed) for number, seed in enumerate([0, 1, 1, 0])] == [0, 1, 1, 0]


@contextlib.contextmanager
def file_server():
    """On loopback. It yields its host and port, and the paths that it was asked for."""
    paths = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            paths.append(self.path)
            _, kind, *rest = self.path.split("/", 2)
            self.send_response({"to": 302, "loop": 302, "missing": 404}.get(kind, 200))
            self.send_header("Location", rest[0] if kind == "to" else self.path)
            if kind == "zipped":
                self.send_header("Content-Encoding", "gzip")
            self.end_headers()
            with contextlib.suppress(OSError):
                while kind in ("endless", "slow"):
                    self.wfile.write(bytes(2**20 if kind == "endless" else 1))
                    time.sleep(0.01 * (kind == "slow"))
                self.wfile.write(gzip.compress(PNG) if kind == "zipped" else PNG)

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"127.0.0.1:{server.server_port}", paths
        finally:
            server.shutdown()


def test_urls_are_fetched_only_from_listed_hosts(tiny, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with file_server() as (listed, _), file_server() as (other, asked_of_other):
        core = ImageCore(tiny("qwen3-vl"), image_hosts=[listed])

        def fetched(url):
            return core.prepared(PLACEHOLDER, [url]).images[0]

        assert fetched(f"http://{listed}/a.png") is fetched(f"http://{listed}/to//a.png") is fetched(PNG)
        for url, cause in [
            (f"http://{other}/a.png", f"its URL is on {other}, which is not in image_hosts"),
            (f"http://{listed}@{other}/a.png", f"its URL is on {other},"),
            (f"http://{listed}/to/http://{other}/a.png", f"redirects to {other}, which is not in image_hosts"),
            (f"http://{listed}/to/ftp://{listed}/a.png", "redirects to the scheme 'ftp'"),
            (f"http://{listed}/loop", "redirects more than 5 times"),
            (f"http://{listed}/missing", "the status 404"),
            (f"http://{listed}/endless", "over 16777216 bytes"),
            (f"http://{listed}/zipped", "not a JPEG"),
            (f"https://{listed}/a.png", "cannot be fetched from 127.0.0.1: ConnectError"),
            ("http://127.0.0.1:port/a.png", "its URL is not valid"),
        ]:
            with pytest.raises(InvalidRequest, match=cause):
                fetched(url)
        with pytest.raises(InvalidRequest, match="fetches no URL, as image_hosts is empty"):
            sources.fetch(f"http://{other}/a.png", ModelConfig(model="any").image_hosts)
        assert asked_of_other == []
        assert sources.fetch(f"http://{other}/a.png", ["127.0.0.1"]) == PNG
        monkeypatch.setattr(sources, "FETCH_SECONDS", 0.1)
        with pytest.raises(InvalidRequest, match=r"takes over 0\.1 s"):
            fetched(f"http://{listed}/slow")


def test_the_hosts_in_a_config():
    assert ModelConfig(model="any", image_hosts="A.test, [::1]:80").image_hosts == ("a.test", "[::1]:80")
    for host in ("https://a.test", "*", "a.test/photos"):
        with pytest.raises(ConfigError, match="image_hosts: each must be HOST or HOST:PORT"):
            ModelConfig(model="any", image_hosts=[host])
