"""timm's loader alone, with no model behind it. On one core it needs no worker processes."""

# timm has few types, and a PYTHON of the user's may lack it.
# mypy: allow-untyped-calls, disable-error-code=import-not-found
import time

from peer import flags, record_epoch
from timm.data.dataset import ImageDataset
from timm.data.loader import fast_collate
from timm.data.transforms_factory import create_transform
from torch.utils.data import DataLoader

parser = flags(__doc__)
parser.add_argument("--augment", choices=["rrc,flip"], required=True)
parser.add_argument("--image-size", type=int, required=True)
parser.add_argument("--bytes", action="store_true", help="leave normalising to a GPU's prefetcher")
args = parser.parse_args()

transform = create_transform(
    args.image_size, is_training=True, color_jitter=0, use_prefetcher=args.bytes
)
images = ImageDataset(str(args.data_dir / "train"), transform=transform)
collate = fast_collate if args.bytes else None
loader = DataLoader(images, args.batch_size, shuffle=True, collate_fn=collate)
for _ in range(args.epochs):
    start = time.perf_counter()
    for _ in loader:
        pass
    record_epoch(args, time.perf_counter() - start, accuracy=0)
